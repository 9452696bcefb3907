# The provider's side, with the backbone on two nodes. docs/many-devices.md says what to change for more.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../provider, other-nodes, network.yaml]
patches:
  - path: torchrun.yaml
    target: {kind: Job}
  # Rank 0 alone listens, so it alone can be probed.
  - target: {kind: Job, name: backbone-nodes}
    patch: |
      - {op: remove, path: /spec/template/spec/containers/0/startupProbe}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe}
