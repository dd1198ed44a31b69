# Any image of Debian 12 will do as a base.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS system
# PoCL runs the kernels where there is no GPU, and links them with binutils' ld.
# NVIDIA's container runtime mounts its OpenCL driver, but not the ICD file that names it.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        binutils ca-certificates curl pocl-opencl-icd python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /cache --shell /usr/sbin/nologin qlstm \
    && install -d -o qlstm -g qlstm /models /cache \
    && install -d -o qlstm -g qlstm -m 700 /state

FROM system AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /venv
WORKDIR /source
COPY requirements/run.txt requirements/
# The image has Debian's PoCL, so it needs none from a wheel.
RUN sed --in-place '/^pocl-binary-distribution/d' requirements/run.txt \
    && /venv/bin/pip install --no-cache-dir --requirement requirements/run.txt
COPY . .
RUN /venv/bin/pip install --no-cache-dir --no-deps --no-build-isolation .

FROM system
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH \
    QLSTM_HOST=0.0.0.0 \
    QLSTM_PORT=8000 \
    QLSTM_DIR=/models \
    QLSTM_STATE=/state/state.db \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts NVIDIA's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /models /state /cache
EXPOSE 8000
# A certificate does not name the loopback address, so the check does not verify it.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD curl --fail --silent --show-error --noproxy '*' --insecure "http${QLSTM_TLS_CERT:+s}://127.0.0.1:$QLSTM_PORT/healthz"
# As process 1, a server would ignore SIGTERM until its models are built, and nothing would reap orphans.
ENTRYPOINT ["tini", "-s", "--", "qlstm"]
CMD ["serve"]
