# splitfl provider, which runs each job as a Kubernetes Job. docs/provider-kubernetes.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfl
resources: [namespace.yaml, role.yaml, service.yaml, network-policy.yaml]
# A change of the policy restarts the service. Its jobs then go on from their checkpoints.
configMapGenerator:
  - name: splitfl-policy
    files: [policy.yaml]
images:
  - name: splitfl
    newName: splitfl  # where you pushed the image, as in policy.yaml
    newTag: latest
