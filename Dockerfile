# docker build -t jaxinfer .
# docs/guides/deploying.md shows how to build it for CUDA, and with a model inside.

ARG BASE=python:3.12-slim

FROM ${BASE} AS installed
# cuda12 or cuda13. Their wheels bring CUDA's libraries, and the host brings the driver.
ARG CUDA=
COPY . /source
RUN python3 -m venv /opt/jaxinfer \
    && /opt/jaxinfer/bin/pip install --no-cache-dir "/source${CUDA:+[$CUDA]}"

FROM ${BASE} AS runtime
COPY --from=installed /opt/jaxinfer /opt/jaxinfer
RUN useradd --uid 10001 --user-group --create-home jaxinfer \
    && install -d -o jaxinfer -g jaxinfer -m 700 /cache /models
USER 10001:10001
WORKDIR /home/jaxinfer
ENV PATH=/opt/jaxinfer/bin:$PATH \
    JAXINFER_CACHE=/cache \
    HF_HOME=/cache/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# A Hub id to convert into /models/model, with options for `jaxinfer convert`.
ARG MODEL=
ARG CONVERT=
# The flags that it will be served with, as programs are compiled for their settings.
ARG FLAGS=
ARG CUDA=
# A build has no GPU, so an image for CUDA compiles at its first start.
RUN --mount=type=secret,id=hf_token,uid=10001 \
    if [ -n "$MODEL" ]; then \
        HF_HOME=/tmp/hub HF_TOKEN_PATH=/run/secrets/hf_token \
            jaxinfer convert "$MODEL" /models/model $CONVERT \
        && rm -rf /tmp/hub \
        && if [ -z "$CUDA" ]; then jaxinfer compile /models/model $FLAGS; fi; \
    fi
ENV FLAGS=$FLAGS

EXPOSE 8080
HEALTHCHECK --start-period=10m --interval=15s --timeout=5s \
    CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
# The arguments are those of `jaxinfer serve`.
ENTRYPOINT ["sh", "-c", "exec jaxinfer serve --host 0.0.0.0 $FLAGS \"$@\"", "jaxinfer"]
CMD ["/models/model"]
