# IMPALA: actors never wait for new weights, and V-trace corrects for their lag
algorithm: {name: impala, lr: 1.0e-3, max_grad_norm: 1}
network: {hidden: [64, 64]}
