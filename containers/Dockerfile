# Build from the repository's root: `make docker` or `make sif` (docs/clusters.md). With no Docker:
#   buildah bud --file containers/Dockerfile --tag drgrpo .
#   buildah push drgrpo docker-archive:drgrpo.tar
#   apptainer build containers/drgrpo.sif docker-archive:drgrpo.tar

# Any Debian or Ubuntu with Python 3.11 or newer will do. Its compiler and Python are not pinned.
ARG BASE=nvidia/cuda:13.0.2-base-ubuntu24.04@sha256:2ab6381d970b211fb93853796dc6707eb8a72575a375c422b17cf4d8b2641701
FROM ${BASE}

# torch.compile and build_kernels both call a compiler at run time. Records ask git for the commit.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:${PATH}

ARG LOCK=containers/requirements.txt
COPY ${LOCK} /opt/requirements.txt
# setuptools goes first, so that building a source package fetches nothing that is not locked.
# Behind a private certificate authority, add: --secret id=ca,src=BUNDLE.crt
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && python3 -m venv /opt/venv \
    && install="pip install --no-cache-dir --no-deps --no-build-isolation --require-hashes" \
    && awk '/^[^ ]/ { keep = /^setuptools==/ } keep' /opt/requirements.txt > /tmp/setuptools.txt \
    && $install --requirement /tmp/setuptools.txt \
    && $install --requirement /opt/requirements.txt \
    && rm /tmp/setuptools.txt

COPY . /opt/drgrpo
RUN pip install --no-cache-dir --no-deps --no-build-isolation /opt/drgrpo \
    && pip check \
    && chmod -R a+rX /opt/drgrpo \
    && useradd --create-home --uid 10001 researcher \
    && install --directory --owner researcher /project

# `make docker` runs as the caller, who has no entry in /etc/passwd. torch needs a name all the same.
ENV USER=researcher
USER researcher
WORKDIR /project
ENTRYPOINT ["snakemake", "--snakefile", "/opt/drgrpo/Snakefile"]
CMD ["reproduce", "--cores", "all"]
