# Three images: --target server, builder or trainer. Build from the top of the repository.

FROM python:3.11-slim AS server
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# A new volume takes its owner from the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home tokenreel && \
    install -d -o tokenreel /data /runs /inputs /inputs/corpus /home/tokenreel/.cache
COPY . /opt/tokenreel
# tokenizers turns ids back into text, for `explain` and the web page.
RUN chmod -R a+rX /opt/tokenreel && pip install "/opt/tokenreel[cloud]" tokenizers
USER 10001
WORKDIR /home/tokenreel
ENTRYPOINT ["tokenreel"]

FROM server AS builder
USER root
RUN pip install "/opt/tokenreel[hub,dask]"
# The demo corpus: Python's own library.
RUN cp "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"/*.py /inputs/corpus
USER 10001

FROM server AS trainer
USER root
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" torch
USER 10001
