# PPO with a recurrent network, for partial observations
extends: ppo
algorithm: {name: recurrent-ppo}
network: {recurrent: gru, hidden: [64]}
