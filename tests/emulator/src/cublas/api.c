/* The entry points of libcublas, with the parameter names of its manual. Each operation is one kernel. */
#include "matrices.h"

typedef enum { BLAS_SUCCESS = 0, BLAS_NOT_INITIALIZED = 1, BLAS_EXECUTION_FAILED = 13 } BlasStatus;
typedef enum { DATA_F32 = 0, DATA_F16 = 2, DATA_BF16 = 14 } DataType; /* numbered as cudaDataType */
enum { COMPUTE_F16 = 64, COMPUTE_F16_PEDANTIC = 65 };                 /* numbered as cublasComputeType_t */

typedef struct {
    Stream *stream;
    int math_mode; /* which has no effect: there is no TF32 rounding */
} Handle;

BlasStatus cublasCreate_v2(Handle **handle) {
    LOCK_UNTIL_RETURN;
    if (emu_enter_runtime() != SUCCESS) {
        return BLAS_NOT_INITIALIZED;
    }
    *handle = calloc(1, sizeof **handle);
    return BLAS_SUCCESS;
}

BlasStatus cublasDestroy_v2(Handle *handle) {
    free(handle);
    return BLAS_SUCCESS;
}

BlasStatus cublasSetStream_v2(Handle *handle, Stream *stream) {
    handle->stream = stream;
    return BLAS_SUCCESS;
}

BlasStatus cublasSetMathMode(Handle *handle, int mode) {
    handle->math_mode = mode;
    return BLAS_SUCCESS;
}

BlasStatus cublasGetMathMode(Handle *handle, int *mode) {
    *mode = handle->math_mode;
    return BLAS_SUCCESS;
}

const char *cublasGetStatusName(BlasStatus status) {
    return status == BLAS_EXECUTION_FAILED ? "CUBLAS_STATUS_EXECUTION_FAILED" : "CUBLAS_STATUS_NOT_INITIALIZED";
}

const char *cublasGetStatusString(BlasStatus status) {
    if (status == BLAS_EXECUTION_FAILED) {
        return "the function failed to launch on the GPU";
    }
    return "the library was not initialized";
}

static BlasStatus launch(Handle *handle, const char *name, Action *action, const Operands *operands) {
    LOCK_UNTIL_RETURN;
    Status status = emu_enter_runtime();
    if (status == SUCCESS) {
        status = emu_launch(handle->stream, name, action, operands, sizeof *operands);
    }
    if (status != SUCCESS) {
        emu_log("error %d %s", status, name);
        return BLAS_EXECUTION_FAILED;
    }
    return BLAS_SUCCESS;
}

static Type type_of(DataType a_type, DataType b_type, DataType c_type) {
    if (a_type != c_type || b_type != c_type) {
        emu_die("a product of mixed types is not emulated");
    }
    switch (c_type) {
    case DATA_F32:
        return F32;
    case DATA_F16:
        return F16;
    case DATA_BF16:
        return BF16;
    default:
        emu_die("cuBLAS's data type %d is not emulated", c_type);
    }
}

/* Reads alpha or beta, which have the type of the computation. Old callers name that by a DataType. */
static float scalar(const void *address, int compute_type) {
    bool is_half = compute_type == COMPUTE_F16 || compute_type == COMPUTE_F16_PEDANTIC || compute_type == DATA_F16;
    return load(is_half ? F16 : F32, address);
}

BlasStatus cublasGemmStridedBatchedEx(Handle *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                                      const void *a, DataType a_type, int lda, int64_t stride_a, const void *b,
                                      DataType b_type, int ldb, int64_t stride_b, const void *beta, void *c,
                                      DataType c_type, int ldc, int64_t stride_c, int count, int compute_type,
                                      int algorithm) {
    Operands operands = {
        .type = type_of(a_type, b_type, c_type),
        .rows = m,
        .columns = n,
        .depth = k,
        .count = count,
        .alpha = scalar(alpha, compute_type),
        .beta = scalar(beta, compute_type),
        .a = {.address = a, .leading = lda, .stride = stride_a, .is_transposed = transa},
        .b = {.address = b, .leading = ldb, .stride = stride_b, .is_transposed = transb},
        .c = {.address = c, .leading = ldc, .stride = stride_c},
    };
    return launch(handle, "gemm", multiply_matrices, &operands);
}

BlasStatus cublasGemmEx(Handle *handle, int transa, int transb, int m, int n, int k, const void *alpha, const void *a,
                        DataType a_type, int lda, const void *b, DataType b_type, int ldb, const void *beta, void *c,
                        DataType c_type, int ldc, int compute_type, int algorithm) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                                      beta, c, c_type, ldc, 0, 1, compute_type, algorithm);
}

BlasStatus cublasSgemmStridedBatched(Handle *handle, int transa, int transb, int m, int n, int k, const float *alpha,
                                     const float *a, int lda, int64_t stride_a, const float *b, int ldb,
                                     int64_t stride_b, const float *beta, float *c, int ldc, int64_t stride_c,
                                     int count) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, DATA_F32, lda, stride_a, b, DATA_F32,
                                      ldb, stride_b, beta, c, DATA_F32, ldc, stride_c, count, DATA_F32, 0);
}

BlasStatus cublasSgemm_v2(Handle *handle, int transa, int transb, int m, int n, int k, const float *alpha,
                          const float *a, int lda, const float *b, int ldb, const float *beta, float *c, int ldc) {
    return cublasSgemmStridedBatched(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);
}

BlasStatus cublasSgemmBatched(Handle *handle, int transa, int transb, int m, int n, int k, const float *alpha,
                              const float **a, int lda, const float **b, int ldb, const float *beta, float **c, int ldc,
                              int count) {
    Operands operands = {
        .type = F32,
        .rows = m,
        .columns = n,
        .depth = k,
        .count = count,
        .is_listed = true,
        .alpha = *alpha,
        .beta = *beta,
        .a = {.address = a, .leading = lda, .is_transposed = transa},
        .b = {.address = b, .leading = ldb, .is_transposed = transb},
        .c = {.address = c, .leading = ldc},
    };
    return launch(handle, "gemm", multiply_matrices, &operands);
}

BlasStatus cublasSgeam(Handle *handle, int transa, int transb, int m, int n, const float *alpha, const float *a,
                       int lda, const float *beta, const float *b, int ldb, float *c, int ldc) {
    Operands operands = {
        .type = F32,
        .rows = m,
        .columns = n,
        .count = 1,
        .alpha = *alpha,
        .beta = *beta,
        .a = {.address = a, .leading = lda, .is_transposed = transa},
        .b = {.address = b, .leading = ldb, .is_transposed = transb},
        .c = {.address = c, .leading = ldc},
    };
    return launch(handle, "geam", add_matrices, &operands);
}
