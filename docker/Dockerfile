FROM python:3.14-slim

# PyPI's torch brings several gigabytes of CUDA with it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1
RUN pip install --index-url "$TORCH_INDEX" torch torchvision
COPY . /src
# What a Flower app of your own needs beside fedcouple.
ARG PACKAGES=
RUN pip install /src $PACKAGES

RUN useradd --uid 1000 fedcouple && install -d -o fedcouple -g fedcouple /srv/runs
USER 1000:1000
WORKDIR /srv
# A home and a name that also serve under `--user`.
ENV HOME=/tmp USER=fedcouple

# A server touches this file while it serves its run, a client whenever its server answers.
# Clients wait for a healthy server, which may first have to download its data.
ENV FEDCOUPLE_HEALTH_FILE=/tmp/healthy PYTHONUNBUFFERED=1
HEALTHCHECK --interval=5s --start-period=15m \
    CMD find "$FEDCOUPLE_HEALTH_FILE" -newermt "20 seconds ago" | grep -q .

ENTRYPOINT ["fedcouple"]
CMD ["--help"]
