# kubectl apply -k deploy. It needs the secret and the image that docs/deployment.md describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qlstm
resources:
  - kubernetes/qlstm.yaml
  - kubernetes/haproxy.yaml
  - kubernetes/valkey.yaml
configMapGenerator:
  - name: haproxy
    files: [haproxy.cfg]
images:
  - name: qlstm
    newName: registry.example.com/qlstm
    newTag: 0.3.0
