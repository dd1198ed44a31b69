# All replicas mount both, so name a storageClassName that allows that and has file locks, such as NFS 4.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qlstm-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 8Gi }
---
# A new replica finds the kernels that the others have built.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qlstm-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 8Gi }
