FROM python:3.11-slim-bookworm

# cpu, or one of PyTorch's CUDA builds, such as cu130. Those bring their own CUDA libraries.
ARG TORCH=cpu

WORKDIR /opt/potluck
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/${TORCH}" torch==2.13.0
COPY . .
RUN pip install --no-cache-dir --constraint requirements.txt . \
    && useradd --create-home --uid 1000 potluck \
    && install --directory --owner potluck --mode 700 /srv/state /srv/join

ENV PATH="/opt/potluck/docker:${PATH}" PYTHONUNBUFFERED=1
USER 1000
WORKDIR /srv/state
CMD ["potluck", "--help"]
