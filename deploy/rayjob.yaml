# For KubeRay 1.6. Push the image where your cluster can pull it, and put its name in all three places.
# To use Redis, add redis.url=… to the entrypoint, and first:
#   kubectl create secret generic qfleet-redis --from-file=password=FILE
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: qfleet-runs}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: qfleet-pong}
spec:
  # A retry gets a new cluster, and resumes from the volume.
  entrypoint: >-
    qfleet train atari/apex learner.device=cuda metrics.host=0.0.0.0 metrics.port=9464
    cluster.wait_seconds=600 --out /runs/pong
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "30"}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          terminationGracePeriodSeconds: 60
          containers:
            - name: head
              image: qfleet
              env:
                - name: QFLEET_REDIS_PASSWORD
                  valueFrom: {secretKeyRef: {name: qfleet-redis, key: password, optional: true}}
              resources: {limits: {cpu: "2", memory: 8Gi}}
              # Suspending the job deletes its cluster without a signal to the driver.
              lifecycle:
                preStop: {exec: {command: [sh, -c, "qfleet stop /runs/pong || true"]}}
              volumeMounts: [{name: runs, mountPath: /runs}]
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: qfleet-runs}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        rayStartParams: {num-cpus: "1"}  # the other cores are left to the shards
        template:
          spec:
            terminationGracePeriodSeconds: 60
            containers:
              - name: learner
                image: qfleet
                lifecycle: {preStop: {exec: {command: [sleep, "45"]}}}  # until the driver has saved
                resources: {limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}}
      - groupName: cpu
        replicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 60
            containers:
              - name: actors
                image: qfleet
                lifecycle: {preStop: {exec: {command: [sleep, "45"]}}}  # until the driver has saved
                resources: {limits: {cpu: "8", memory: 8Gi}}
