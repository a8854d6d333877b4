# CIFAR-100 Split, as in the GPM and IRGP papers: task-incremental.
set:
  method: irgp
  data: {source: cifar100, tasks: 10, order: natural, validation: 0.05}
  model:
    name: alexnet
    image_size: 32
    mean: [0.4914, 0.4824, 0.4467]
    std: [0.2471, 0.2435, 0.2616]
  train: {epochs: 200, lr: 0.01, batch_size: 64, schedule: plateau}
  projector: {epsilon: 0.97, epsilon_step: 0.003, images: [24, 100, 100, 125, 125], zeta_conv: 0.95}
  augment.test_crop: null
  eval: {batch_size: 64, batch_norm: batch}
  replay.images: 2000
