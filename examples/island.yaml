# One island of two nodes on Kubernetes. Give it your image, and a ZEROBAND_ISLAND of its own:
#
#   kubectl create secret generic zeroband --from-file=token=$HOME/zeroband.token
#   kubectl apply -f examples/island.yaml
#
# Its pods need only dial out, to the run's address.
apiVersion: v1
kind: Service
metadata:
  name: island
spec:
  clusterIP: None  # Each pod gets a name, by which torchrun's nodes meet.
  publishNotReadyAddresses: true
  selector:
    app: island
  ports:
    - {name: rendezvous, port: 29400}
---
apiVersion: batch/v1
kind: Job  # Unlike a Deployment, it is not started again after `zeroband stop`.
metadata:
  name: island
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 100
  template:
    metadata:
      labels:
        app: island
    spec:
      subdomain: island
      restartPolicy: OnFailure
      enableServiceLinks: false  # A Service named zeroband would set ZEROBAND_PORT.
      terminationGracePeriodSeconds: 120  # For the script's own save.
      # To accept connections at the nodes' addresses instead, add these and remove ADVERTISE:
      # hostNetwork: true
      # dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: train
          image: registry.example.org/trainer:1  # It has torch, the wheel and train.py.
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=island-0.island
            - --master-port=29400
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: ZEROBAND_COORDINATOR, value: "a.example.org:29700"}
            - {name: ZEROBAND_TOKEN_FILE, value: /run/zeroband/token}
            - {name: ZEROBAND_ISLAND, value: site-b}
            - {name: ZEROBAND_PORT, value: "29701"}
            - {name: ZEROBAND_ADVERTISE, value: none}
            - {name: ZEROBAND_REPLACE, value: "1"}
            # Only global_group() builds anything there. The pod's user may have no home.
            - {name: TORCH_EXTENSIONS_DIR, value: /tmp/torch-extensions}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: token, mountPath: /run/zeroband, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret:
            secretName: zeroband
        - name: shm  # NCCL and data loaders need more than the default 64 MB.
          emptyDir:
            medium: Memory
