# Rainbow: Ape-X's learner with a return distribution and noisy nets
extends: apex
algorithm:
  name: rainbow
  distribution: categorical
  lr: 3.0e-3  # the outer atoms' logits must fall far to reach zero probability
exploration: {kind: noisy, ladder: true}
replay: {alpha: 0.5}
