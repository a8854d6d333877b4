# CIFAR-100 Sup, as in the GPM and IRGP papers: one superclass a task.
set:
  method: irgp
  data: {source: cifar100, stream: superclass, tasks: 20, validation: 0.05}
  model: {name: lenet, image_size: 32, mean: 0, std: 1}
  augment.test_crop: null
  train: {epochs: 50, lr: 0.01, batch_size: 64, schedule: plateau}
  projector: {epsilon: 0.98, epsilon_step: 0.001, images: [24, 100, 125, 125], zeta_conv: 0.95}
