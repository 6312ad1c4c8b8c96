apiVersion: v2
name: gardu
description: The control plane of Gardu, a GPU-as-a-Service platform
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
