apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    metadata:
      labels: {splitfl/group: backbone}
    spec:
      containers:
        - name: splitfl
          # The first node has no index. When a rank dies, every node's pod fails and is replaced.
          # The ranks' traffic is plaintext, so your cluster must enforce the NetworkPolicy in network.yaml.
          command:
            - sh
            - -c
            - >-
              export PET_NODE_RANK=$((${JOB_COMPLETION_INDEX:--1} + 1));
              exec splitfl "$@" --set=parties.backbone.engine=torch --set=parties.backbone.allow_plaintext=true
              --ranks="$PET_NPROC_PER_NODE"
            - splitfl
          # splitfl starts torchrun, which reads its options from these.
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: "1"}
            - {name: PET_MASTER_ADDR, value: backbone-first}
            - {name: PET_MASTER_PORT, value: "29500"}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
