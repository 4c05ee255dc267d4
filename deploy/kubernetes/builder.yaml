# The builder service. Submit with: tokenreel build --builder tokenreel-builder:50052 ...
apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenreel-builder}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tokenreel-builder}
  template:
    metadata:
      labels: {app: tokenreel-builder}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      # By default, fsGroup is not applied to a ReadWriteMany volume, whose top folder is then root's.
      initContainers:
        - name: own-volume
          image: tokenreel-builder
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "chown 10001:10001 /data || echo 'user 10001 must be able to write to /data'"]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: builder
          image: tokenreel-builder
          imagePullPolicy: IfNotPresent
          args: [builder, /data, "--listen=0.0.0.0:50052", "--http=0.0.0.0:9090", --allow=/inputs, "--allow=hf://", --workers=8]
          env:
            - name: TOKENREEL_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenreel, key: token}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: metrics, containerPort: 9090}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 2, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50052}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "8", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: inputs, mountPath: /inputs, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tokenreel-data}
        - name: inputs
          persistentVolumeClaim: {claimName: tokenreel-inputs, readOnly: true}
---
apiVersion: v1
kind: Service
metadata: {name: tokenreel-builder}
spec:
  selector: {app: tokenreel-builder}
  ports: [{name: grpc, port: 50052}]
