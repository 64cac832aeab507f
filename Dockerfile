# Serving images without torch. Mount a bundle and name it:
#   docker build --target cpu -t mdha .
#   docker run -p 127.0.0.1:8000:8000 -v "$PWD/build/demo:/models/demo:ro" mdha /models/demo

# This stage has the C compiler for the CPU operators.
FROM python:3.11 AS wheel
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.11-slim AS base
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir "pip>=25.1" \
 && pip install --no-cache-dir -c constraints.txt --group runtime
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --no-deps /wheels/*.whl \
 && useradd --create-home mdha
WORKDIR /home/mdha
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]

# Run it with --gpus. Build the engine with the same image: --entrypoint mdha ... build /models/demo
FROM base AS tensorrt
RUN pip install --no-cache-dir "tensorrt>=10.16,<12"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER mdha
ENTRYPOINT ["mdha", "serve", "--host", "0.0.0.0", "--backend", "tensorrt"]

# For engines that TensorRT-RTX built, which only the same release of it can run: constraints.txt pins that.
FROM base AS rtx
RUN pip install --no-cache-dir -c /src/constraints.txt tensorrt-rtx
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER mdha
ENTRYPOINT ["mdha", "serve", "--host", "0.0.0.0", "--backend", "tensorrt"]

FROM base AS cpu
USER mdha
ENTRYPOINT ["mdha", "serve", "--host", "0.0.0.0", "--backend", "cpu"]
