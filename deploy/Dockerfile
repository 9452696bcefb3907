# From the repository's root: docker build -f deploy/Dockerfile -t splitfl .
# Any Debian image with Python 3.11 or 3.12 and pip will do as the base.
ARG BASE=python:3.11-slim
FROM ${BASE}

# MindSpore's kernels need the OpenMP runtime.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists

# Such as "[torch]".
ARG EXTRAS=""
COPY . /src
RUN pip install --no-cache-dir "/src${EXTRAS}" && rm -r /src

# Compose runs as the host's user, whom the image does not know. So anyone may work in the home folder, and
# libraries find the user's name and home in the environment.
RUN useradd --uid 10001 --no-create-home splitfl && install --directory --mode 1777 /home/splitfl
ENV HOME=/home/splitfl USER=splitfl
USER 10001:10001
WORKDIR /home/splitfl
# Downloaded models are kept on the run's volume, so that a restart does not fetch them again.
ENV HF_HOME=/home/splitfl/run/huggingface
# The image has no C compiler, with which PyTorch would build some kernels for a GPU at their first use.
ENV TORCH_DISABLE_NATIVE_JIT=1
ENTRYPOINT ["splitfl"]
