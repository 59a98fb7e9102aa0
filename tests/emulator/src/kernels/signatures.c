/* Finds the function that stands for a kernel, and reads the kernel's parameters from its C++ signature. */
#include "kernel.h"

char *__cxa_demangle(const char *mangled, char *buffer, size_t *size, int *status);

/* A row fits a kernel of that name whose signature also has that text. */
static const struct {
    const char *name;
    const char *text;
    KernelFunction *run;
} known_kernels[] = {
    {"_UnaryElementWise", "", unary},
    {"_BinaryElementWiseSimple", "", binary_simple},
    {"_BinaryElementWiseRhsPerChannelBatch1", "", binary_by_channel},
    {"_BinaryElementWiseRhsPerChannelBatchN", "", binary_by_channel_in_batch},
    {"_BinaryElementWise", "", binary_broadcast},
    {"_Fill", "", fill},
    {"BroadcastBiasKernel", "", broadcast_bias},
    {"BiasGeluKernel", "<float>", bias_gelu},
    {"VectorizedBiasGeluKernel", "<float>", bias_gelu},
    {"softmax_warp_forward", ", false>(", softmax},
    {"cuApplyLayerNorm", "<float, float, float, false", layer_norm},
    {"_GatherKernel", "", gather},
    {"_SliceKernel", "<false", slice},
    {"TransposeKernel", "", transpose},
    {"Transpose3DKernel", "", transpose_3d},
    {"Transpose4DKernelParallelizeMultipleElementsPerThreadInInnermostDim", "", transpose_4d},
    {"_SplitKernel", "", split},
    {"_SplitKernelSameSplitDim", "", split_evenly},
    {"_SplitSmallInnerKernel", "", split_rows},
    {"_Split3InnerKernel", "", split_rows_in_three},
    {"_ConcatKernel", "", concat},
    {"_ConcatKernelSameConcatDim", "", concat_evenly},
    {"_ConcatKernelOutputMajor", "", concat_by_output},
    {"NonZeroCountEachBlockKernel", "", count_non_zero},
    {"UnRolledNonZeroOutputPositionsKernel", "", list_non_zero},
    {"DeviceScanInitKernel", "", prepare_scan},
    {"DeviceScanKernel", "plus<void> >::Policy1000, int*, int*,", scan},
    {"DeviceScanKernel", "plus<void> >::Policy900, int*, int*,", scan},
};

static const char *type_names[TYPE_COUNT] = {
    [F32] = "float",
    [F64] = "double",
    [F16] = "__half",
    [BF16] = "onnxruntime::BFloat16",
    [I8] = "signed char",
    [U8] = "unsigned char",
    [I16] = "short",
    [U16] = "unsigned short",
    [I32] = "int",
    [U32] = "unsigned int",
    [I64] = "long",
    [U64] = "unsigned long",
    [BOOL] = "bool",
};

/* The size of a TArray<T, n>: its length, any padding, and n entries. */
static size_t size_of_table(const char *declaration) {
    size_t capacity = atoi(strrchr(declaration, ',') + 1);
    if (strstr(declaration, "DivMod<int>")) {
        return offsetof(DivModTable, at) + capacity * sizeof(DivMod);
    }
    if (strstr(declaration, "TArray<int,")) {
        return sizeof(int) + capacity * sizeof(int);
    }
    return offsetof(Table, at) + capacity * sizeof(int64_t);
}

/* A parameter of any other type, such as a functor, is never read and gets no size. */
static Parameter parse_parameter(const char *declaration) {
    Parameter parameter = {.size = 0};
    for (Type type = 0; type < TYPE_COUNT; type++) {
        if (strncmp(declaration, type_names[type], strlen(type_names[type])) == 0) {
            parameter = (Parameter){.size = size_of(type), .type = type};
        }
    }
    if (declaration[strlen(declaration) - 1] == '*') {
        parameter.size = sizeof(void *);
    } else if (strstr(declaration, "TArray<")) {
        parameter.size = size_of_table(declaration);
    } else if (strstr(declaration, "DivMod<")) {
        parameter.size = strstr(declaration, "DivMod<int>") ? sizeof(DivMod) : sizeof(int64_t);
    }
    return parameter;
}

static void add_parameter(Kernel *kernel, const char *declaration) {
    Parameter parameter = parse_parameter(declaration);
    if (kernel->parameter_count == MOST_PARAMETERS || parameter.size > LARGEST_ARGUMENT) {
        emu_die("the arguments of %s are too large", kernel->signature);
    }
    kernel->parameters[kernel->parameter_count++] = parameter;
}

/* Cuts the parameter list at each comma that is outside angle brackets. */
static void parse_parameters(Kernel *kernel) {
    char *list = strdup(strrchr(kernel->signature, '(') + 1);
    const char *declaration = list;
    int depth = 0;
    for (char *at = list; *at; at++) {
        if (*at == '<') {
            depth++;
        } else if (*at == '>') {
            depth--;
        } else if (depth == 0 && (*at == ',' || *at == ')')) {
            *at = '\0';
            add_parameter(kernel, declaration + strspn(declaration, " "));
            declaration = at + 1;
        }
    }
    free(list);
}

/* Whether `name` stands between a namespace and the start of the template's or the function's arguments. */
static bool has_name(const char *signature, const char *name) {
    const char *found = strstr(signature, name);
    if (!found || found == signature) {
        return false;
    }
    char next = found[strlen(name)];
    return found[-1] == ':' && (next == '<' || next == '(');
}

const Kernel *kernel_named(const char *mangled_name) {
    const char *signature = __cxa_demangle(mangled_name, NULL, NULL, NULL);
    if (!signature) {
        emu_die("the kernel %s is not emulated", mangled_name);
    }
    for (size_t n = 0; n < COUNT_OF(known_kernels); n++) {
        if (has_name(signature, known_kernels[n].name) && strstr(signature, known_kernels[n].text)) {
            Kernel *kernel = malloc(sizeof *kernel);
            *kernel = (Kernel){.name = known_kernels[n].name, .signature = signature, .run = known_kernels[n].run};
            parse_parameters(kernel);
            return kernel;
        }
    }
    emu_die("the kernel %s is not emulated", signature);
}
