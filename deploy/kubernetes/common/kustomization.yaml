# What the Jobs of both sides share.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: job.yaml
    target: {kind: Job}
