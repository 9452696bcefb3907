# From the repository's root: docker build -f deploy/Dockerfile -t splitfl .
FROM python:3.11-slim

# MindSpore's kernels need the OpenMP runtime.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists

# Such as "[torch]".
ARG EXTRAS=""
COPY . /src
RUN pip install --no-cache-dir "/src${EXTRAS}" && rm -r /src && useradd --uid 10001 --create-home splitfl

USER 10001:10001
WORKDIR /home/splitfl
# Downloaded models are kept on the run's volume, so that a restart does not fetch them again.
ENV HF_HOME=/home/splitfl/run/huggingface
ENTRYPOINT ["splitfl"]
