# Both must be shared between nodes. The one for datasets must support hard links.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenreel-data}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenreel-inputs}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}
