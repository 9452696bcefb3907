apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [nodes.yaml]
components: [../../common]
images:
  - name: splitfl
    newName: splitfl  # where you pushed the image
    newTag: latest
