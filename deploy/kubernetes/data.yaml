# Data servers behind a headless service. Trainers use server="tokenreel-data:50051".
apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenreel-data}
spec:
  replicas: 2
  selector:
    matchLabels: {app: tokenreel-data}
  template:
    metadata:
      labels: {app: tokenreel-data}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: data
          image: tokenreel-server
          imagePullPolicy: IfNotPresent
          args: [serve, /data, "--listen=0.0.0.0:50051", "--http=0.0.0.0:9090", --workers=2]
          env:
            - name: TOKENREEL_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenreel, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 2, timeoutSeconds: 3}
          # Not health: a hung volume or bucket would restart every replica, and mend none.
          livenessProbe: {tcpSocket: {port: 50051}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tokenreel-data, readOnly: true}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: tokenreel-data}
---
apiVersion: v1
kind: Service
metadata: {name: tokenreel-data}
spec:
  clusterIP: None  # the name gives every replica's address, and loaders spread over them
  publishNotReadyAddresses: true  # a replica with one hung dataset still serves the others
  selector: {app: tokenreel-data}
  ports: [{name: grpc, port: 50051}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: tokenreel-data}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: tokenreel-data}
