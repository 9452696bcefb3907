# An attested provider on dstack, in an Intel TDX VM. docs/attestation.md is the guide.
# dstack measures this file's text, so it takes no variables: replace each word in capitals.
name: splitfl

services:
  provider:
    # A tag would let the registry change the code without changing the measurement.
    image: REGISTRY/splitfl@sha256:DIGEST
    command: [provider, --attested, --listen, "0.0.0.0:7401", --out, run/provider, -c, policy.yaml]
    ports: ["7401:7401"]
    # Docker makes the volume, and the folders of the files below, as root.
    user: "0:0"
    init: true
    restart: unless-stopped
    # Time to finish a step and write a checkpoint.
    stop_grace_period: 5m
    # Running jobs keep their folders here. Only what is used takes memory.
    shm_size: 16gb
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    volumes:
      - /var/run/dstack.sock:/var/run/dstack.sock
      - run:/home/splitfl/run
    configs:
      - {source: policy, target: /home/splitfl/policy.yaml}
      - {source: acme, target: /home/splitfl/run/provider/tenants/acme/provider.pem}
    # For GPUs, add these lines, and list the GPUs in the policy's devices.
    # deploy:
    #   resources:
    #     reservations:
    #       devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

configs:
  policy:
    content: |
      tenants: [acme]
      models: [HuggingFaceTB/SmolLM2-135M-Instruct]
  # The text of the provider.pem that `splitfl provider sign acme.csr` wrote.
  acme:
    content: |
      CERTIFICATE

volumes:
  run:
