FROM python:3.11-slim

# cpu or cuda. docker-compose.gpu.yml sets cuda.
ARG TORCH_VARIANT=cpu
ENV PIP_NO_CACHE_DIR=1

# Triton builds its kernel launchers with a C compiler.
RUN if [ "$TORCH_VARIANT" = cuda ]; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists; \
    fi

# torch has a separate layer, so that a change to the source does not download it again.
COPY constraints.txt /source/
COPY scripts/install-torch /source/scripts/
RUN sh /source/scripts/install-torch python && pip install --constraint /source/constraints.txt torch

COPY . /source
RUN pip install --constraint /source/constraints.txt /source \
    && install -m 755 /source/docker/run-service /usr/local/bin/ \
    && rm -r /source \
    && useradd --uid 1000 --create-home smoothmark \
    && install -d -m 1777 /models /out /secret

# The directories are writable by any user id, so that Compose can run as the owner of the host's directory.
USER 1000
ENV HF_HOME=/models HOME=/tmp USER=smoothmark
WORKDIR /out
ENTRYPOINT ["smoothmark"]
