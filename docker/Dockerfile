# The exporter, with S3 support and without torch or CUDA. From the top of the repository:
#   docker build --file docker/Dockerfile --tag weightcast .

FROM python:3.12-bookworm AS build
ARG EXTRAS=s3
COPY . /src
# The native code is optional for pip, so the last command makes sure that it was built.
RUN python -m venv --without-pip /opt/weightcast \
    && pip --python /opt/weightcast/bin/python install --no-cache-dir "/src[${EXTRAS}]" \
    && /opt/weightcast/bin/python -c "import weightcast.tensors._kernels, weightcast.engines._engine"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/weightcast /opt/weightcast
# Only a download from the hub writes outside the output, into HF_HOME. A named volume takes this folder's mode, so
# any user can write to it.
RUN install -d -m 1777 /tmp/huggingface
ENV PATH=/opt/weightcast/bin:${PATH} \
    HF_HOME=/tmp/huggingface \
    PYTHONDONTWRITEBYTECODE=1
USER 65532:65532
WORKDIR /data
ENTRYPOINT ["weightcast"]
CMD ["--help"]
