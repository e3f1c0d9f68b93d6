# From the repository's root: docker build -f docker/Dockerfile -t armory-clamp .
# One image serves CPU and CUDA, since the locked torch brings its own CUDA libraries.
ARG BASE=python:3.14-slim
FROM ${BASE}

# `python` must be on the path, and there must be no ENTRYPOINT: Armory sends its own commands.
# It also runs as the host's user, who has no name in here unless USER gives one.
ENV PATH=/opt/venv/bin:$PATH USER=clamp NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY docker/requirements.lock /opt/requirements.lock
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libcairo2 \
 && rm -rf /var/lib/apt/lists/* \
 && python3.14 -m venv /opt/venv \
 && pip install --no-cache-dir --no-deps --requirement /opt/requirements.lock

COPY . /opt/source
RUN pip install --no-cache-dir --no-deps --no-build-isolation /opt/source \
 && useradd --create-home --uid 1000 clamp \
 && install --directory --owner clamp /workspace

USER clamp
WORKDIR /workspace
CMD ["armory-clamp", "demo"]
