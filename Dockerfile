# One recipe for moebox:cpu, moebox:cuda12 and moebox:cuda13. docs/install.md lists the arguments.
# A mirror's address may hold a password, and an image's history has every ARG of its stages. So addresses are named
# only in stages that are thrown away. Docker keeps the proxy variables out of the history, unless an ARG names them.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS debs
ARG APT_MIRROR=
COPY scripts/messages.sh /scripts/
COPY scripts/image/apt.sh /scripts/image/
RUN mkdir -p /debs/partial \
 && /scripts/image/apt.sh --download-only -o Dir::Cache::Archives=/debs ca-certificates libstdc++6 python3 tini

FROM ${BASE_IMAGE} AS system
COPY --from=debs /debs /debs
# /root is opened so that a model folder mounted beneath it can be reached by another user.
RUN DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $(find /debs -name '*.deb') >/dev/null \
 && apt-get clean && rm -r /debs && chmod 755 /root
# Python's libraries bring their own lists of authorities, and would miss one that the base image adds.
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt

FROM system AS pip
ARG APT_MIRROR=
COPY --from=debs /scripts /scripts
RUN /scripts/image/apt.sh python3-venv && python3 -m venv /tools
ENV PATH=/tools/bin:$PATH PIP_CERT=$SSL_CERT_FILE PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# A stage of their own, so that other edits to pyproject.toml download nothing again.
FROM pip AS requirements
COPY pyproject.toml scripts/requirements.py /
RUN python /requirements.py build-system requires >/build.txt && python /requirements.py project dependencies >/run.txt \
 && for each in cuda12 cuda13; do python /requirements.py project optional-dependencies $each >/$each.txt; done \
 && touch /cpu.txt

FROM pip AS packages
ARG PIP_INDEX_URL=
ARG PIP_TRUSTED_HOST=
ARG FLAVOUR=cpu
ARG TORCH=
ARG TORCH_INDEX=
COPY scripts/torch.sh /scripts/
COPY scripts/image/install_torch.sh scripts/image/check_torch.py /scripts/image/
RUN /scripts/image/install_torch.sh
# torch is left out, or pip would bring Triton back, and might replace the flavour's build with the index's own.
# NVRTC and cuBLAS are the versions that the tests use, whichever torch brought.
COPY --from=requirements /run.txt /$FLAVOUR.txt /
RUN sed -i '/^torch\b/d' /run.txt \
 && pip --python /moebox/bin/python install --no-warn-conflicts --requirement /run.txt --requirement /$FLAVOUR.txt

FROM pip AS wheel
ARG APT_MIRROR=
RUN /scripts/image/apt.sh g++ python3-dev
ARG PIP_INDEX_URL=
ARG PIP_TRUSTED_HOST=
COPY --from=requirements /build.txt /
RUN pip install cmake ninja --requirement /build.txt
WORKDIR /source
# The native code is compiled before the rest arrives, so that an edit to Python compiles nothing.
COPY CMakeLists.txt pyproject.toml ./
COPY engine/native engine/native
RUN mkdir appliance profiles webui && touch README.md && pip wheel --no-deps --no-build-isolation --wheel-dir /early .
COPY . .
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel . \
 && python3 -m venv --without-pip /moebox \
 && pip --python /moebox/bin/python install --no-deps /wheel/*.whl

FROM system
COPY --from=packages /moebox /moebox
COPY scripts/image/health.sh /usr/local/bin/moebox-health
# Open to any user, because a new volume takes this folder's mode and the container may run as anyone.
# A copied file has the checkout's mode, which a strict umask closes to that user.
RUN install -d -m 1777 /var/lib/moebox && chmod 755 /usr/local/bin/moebox-health
COPY --from=wheel /moebox /moebox
ARG FLAVOUR=cpu
LABEL org.opencontainers.image.title=Moebox moebox.flavour=$FLAVOUR
ENV PATH=/moebox/bin:$PATH HOME=/tmp LANG=C.UTF-8 NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    MOEBOX_FLAVOUR=$FLAVOUR MOEBOX_HOME=/var/lib/moebox MOEBOX_PORT=8470 \
    MOEBOX_KERNEL_CACHE=/var/lib/moebox/kernel-caches/commands
USER 10001:10001
HEALTHCHECK --interval=5s --timeout=10s --start-period=2m --retries=6 CMD ["moebox-health"]
ENTRYPOINT ["tini", "--", "moebox"]
CMD ["up", "--host", "0.0.0.0"]
# An image that cannot compile the GPU kernels does not build. This needs no card.
RUN case $FLAVOUR in cuda12) card=6.0 ;; cuda13) card=8.9 ;; *) exit 0 ;; esac && scratch=$(mktemp --directory) \
 && HOME=$scratch TMPDIR=$scratch MOEBOX_HOME=$scratch MOEBOX_KERNEL_CACHE=$scratch PYTHONDONTWRITEBYTECODE=1 \
    moebox doctor --card $card \
 && rm -r "$scratch"
