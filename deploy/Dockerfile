# From the repository's root: docker build -f deploy/Dockerfile -t qfleet .
FROM python:3.14-slim
# g++ compiles the update step, and with SWIG builds Box2D; KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ swig wget && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir "/src[atari,box2d]" "ray[default]==2.61.0" && rm -r /src
RUN useradd --create-home --uid 1000 qfleet && install -d -o qfleet /runs
USER qfleet
WORKDIR /home/qfleet
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
