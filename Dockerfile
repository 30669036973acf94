# docker build -t carpool .                                   ONNX and Python models in /models
# docker build -t carpool-tf-serving --target tf-serving .    in place of tensorflow/serving
# docs/guides/deploying.md has the rest.

# Any Linux image with glibc, a shell, and Python 3.11 or newer with venv.
ARG BASE=python:3.11-slim-bookworm
# Any image with cargo and a C compiler, whose glibc is no newer than that of BASE.
ARG RUST_BASE=rust:1-slim-bookworm


FROM ${RUST_BASE} AS front
COPY server/front /src
RUN cd /src && PYO3_NO_PYTHON=1 cargo build --release --locked --features python --target-dir target


FROM ${BASE} AS dependencies
# Any of torch, tensorflow, s3 and gcs, with commas between.
ARG EXTRAS=""
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_CERT
ENV PATH=/opt/carpool/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# With any date here, bytecode is checked against its source's hash. Otherwise it is checked against
# the source's time, which copying a layer can change.
ENV SOURCE_DATE_EPOCH=315532800
WORKDIR /src
# The dependencies go in before the source, so that an edit does not fetch them again.
COPY pyproject.toml constraints.txt LICENSE ./
COPY scripts/build_extension.py scripts/hatch_build.py scripts/
RUN python3 -m venv /opt/carpool \
    && touch README.md \
    && pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"


FROM dependencies AS build
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_CERT
COPY . .
COPY --from=front /src/target/release/libcarpool_front.so _front.abi3.so
RUN pip install --no-deps --force-reinstall . \
    && cp _front.abi3.so /opt/carpool/lib/*/site-packages/carpool_server/transports/compiled/ \
    && python -c 'import carpool_server.transports.compiled._front'


FROM dependencies AS build-tensorflow
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_CERT
RUN pip install --constraint constraints.txt ".[tensorflow]"
COPY . .
COPY --from=front /src/target/release/libcarpool_front.so _front.abi3.so
RUN pip install --no-deps --force-reinstall . \
    && cp _front.abi3.so /opt/carpool/lib/*/site-packages/carpool_server/transports/compiled/ \
    && python -c 'import carpool_server.transports.compiled._front'


FROM ${BASE} AS runtime
# pip compiles what it installs, but Python's own images leave out the standard library's bytecode.
# The root group owns /cache for platforms that choose the user's id themselves.
RUN python3 -m compileall -q -f --invalidation-mode checked-hash \
        -x '/(tests?|idlelib|lib2to3|site-packages)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && echo 'carpool:x:10001:10001::/home/carpool:/sbin/nologin' >> /etc/passwd \
    && echo 'carpool:x:10001:' >> /etc/group \
    && install -d -o 10001 -g 0 -m 775 /cache /home/carpool \
    && install -d /models
COPY deploy/docker/healthcheck.py /usr/local/lib/carpool/
ENV PATH=/opt/carpool/bin:$PATH PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/cache CARPOOL_HOST=0.0.0.0
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
EXPOSE 8500 8501
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-I", "-S", "/usr/local/lib/carpool/healthcheck.py"]


FROM runtime AS tf-serving
COPY --from=build-tensorflow /opt/carpool /opt/carpool
# At the paths that they have in TF Serving's image, which manifests often name.
COPY deploy/docker/tensorflow_model_server deploy/docker/tf_serving_entrypoint.sh /usr/bin/
ENV MODEL_NAME=model MODEL_BASE_PATH=/models
# TensorFlow loads no model without a temporary folder, and this one is there on a read-only root.
ENV TMPDIR=/dev/shm
ENTRYPOINT ["/usr/bin/tf_serving_entrypoint.sh"]
CMD []


FROM runtime AS carpool
COPY --from=build /opt/carpool /opt/carpool
ENTRYPOINT ["carpool"]
CMD ["serve", "/models"]
