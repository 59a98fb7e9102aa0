# From the repository's root: docker build --file examples/container/Dockerfile --tag embeddings:1 .
FROM python:3.13-slim

# The pool's coordinator becomes a child of process 1, which must reap it when it ends.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

# `gpu` brings CUDA and cuDNN as wheels. With no GPU, pass --build-arg RUNTIME=cpu.
ARG RUNTIME=gpu
COPY LICENSE README.md pyproject.toml setup.cfg /source/
COPY gpupool /source/gpupool
RUN pip install --no-cache-dir "/source[${RUNTIME},examples,prometheus]" \
    "celery[redis]==5.7.*" "flask==3.1.*" "gunicorn==27.*"

ENV HF_HOME=/models
RUN hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx && hf download Xenova/all-MiniLM-L6-v2 tokenizer.json

WORKDIR /app
COPY examples/deployed_service.py examples/minilm.py examples/tokenizing.py examples/container/start ./

ENV HF_HUB_OFFLINE=1
ENV PROMETHEUS_MULTIPROC_DIR=/tmp/metrics
ENV GUNICORN_CMD_ARGS=--bind=0.0.0.0:8000
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["tini", "--"]
CMD ["./start"]
