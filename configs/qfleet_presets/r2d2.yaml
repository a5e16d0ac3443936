# Ape-X with a recurrent network and prioritized sequence replay, for partial observations
extends: apex
algorithm: {name: r2d2, batch_size: 512}
network: {recurrent: gru, hidden: [64]}
