# A study as a KubeRay job, on GPU workers that scale up from zero.
#
# Replace IMAGE with one that has `pip install '.[cluster]'` of this project, and BUCKET with yours. Then:
#
#     kubectl create secret generic study-storage --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#     kubectl apply --filename examples/kuberay.yaml
#
# The report and the tables go to the storage. Add --tracking-uri for a team's MLflow server.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: iso-flop
spec:
  entrypoint: >-
    python -m study.launch --space iso_flop --scale paper --storage s3://BUCKET/studies
    --wait-for-nodes --gpus-per-trial 0.25 --max-concurrent 16
  backoffLimit: 3 # a job that is tried again continues the study from the storage
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no trial runs beside the launch
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "60"} # from a stop to the kill
              envFrom:
                - secretRef: {name: study-storage}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: IMAGE
                envFrom:
                  - secretRef: {name: study-storage}
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
