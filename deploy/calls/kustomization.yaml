# kubectl apply -k deploy/calls. It needs the secret and the image that docs/deployment.md describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qlstm
resources:
  - qlstm.yaml
  - volumes.yaml
  - autoscaler.yaml
images:
  - name: qlstm
    newName: registry.example.com/qlstm
    newTag: 0.3.0
