# docs/provider.md lists the keys.
tenants: [acme]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
engines: [torch]  # those that the image has; add mindspore for jobs on CPUs that ask for it
runner:
  kind: kubernetes
  image: splitfl:latest  # where you pushed the image, as in kustomization.yaml
  claim: splitfl-provider
  namespace: splitfl
# For NVIDIA GPUs, list as many as one node has, and give the memory of one:
# devices: [gpu:0]
# gpu_memory: 80GiB
