# Targets: registry and coordinator. Build from the repository's root; see docs/deploy.md.
# BASE is any Debian-like image with python3, at 3.14, and its venv module.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
# The torch of pip's usual index brings CUDA with it. For a smaller image, give PyTorch's CPU index.
ARG TORCH_INDEX=
# Give any value to install from deploy/wheels alone.
ARG OFFLINE=
ENV PIP_NO_INDEX=${OFFLINE:+1} PIP_FIND_LINKS=${OFFLINE:+/src/deploy/wheels} PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./
COPY deploy/wheels deploy/wheels
RUN python3 -m venv /opt/epsilo \
    && /opt/epsilo/bin/pip install --constraint constraints.txt --no-deps \
        ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . .
# Flower brings uv, to fetch the code of apps. Nothing may be installed here.
RUN /opt/epsilo/bin/pip install --constraint constraints.txt '.[transformers]' \
    && /opt/epsilo/bin/pip uninstall --yes uv pip \
    && install -m 755 deploy/health.py /opt/epsilo/bin/epsilo-health

FROM ${BASE} AS runtime
COPY --from=build /opt/epsilo /opt/epsilo
# There is no VOLUME: it would make an anonymous one, which `docker run --rm` deletes.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp epsilo \
    && install -d -m 700 -o epsilo -g epsilo /state /backup
ENV PATH=/opt/epsilo/bin:/usr/local/bin:/usr/bin:/bin HOME=/tmp USER=epsilo \
    EPSILO_CONTAINER=1 EPSILO_HOME=/state/home EPSILO_LOG_FORMAT=json
USER 10001:10001
HEALTHCHECK --interval=30s --timeout=10s --start-period=2m CMD ["epsilo-health"]
ENTRYPOINT ["epsilo"]

FROM runtime AS coordinator
ENV EPSILO_CONSOLE=127.0.0.1:8480
EXPOSE 8443
CMD ["coordinator", "serve"]

FROM runtime AS registry
ENV EPSILO_CONSOLE=127.0.0.1:8481 EPSILO_WITNESSES=/backup
CMD ["registry", "run"]
