# Permuted MNIST, as in the GPM and IRGP papers: domain-incremental, with one shared head.
set:
  method: irgp
  data: {source: mnist, stream: permuted, tasks: 10, order: natural, validation: 0.1}
  model: {name: mlp, image_size: 28, channels: 1, mean: 0.1307, std: 0.3081}
  augment.test_crop: null
  train: {epochs: 5, lr: 0.01, batch_size: 10}
  projector: {epsilon: [0.95, 0.99, 0.99], images: 300, trust: 0.2, search_images: 10}
  eval.batch_size: 2000
# The best by validation in benchmarks/pmnist_*.yaml. The paper gives only the size of the buffer.
methods:
  ewc: {train.lr: 0.03, train.schedule: cosine, ewc.weight: 10}
  owm: {owm.alpha: 0.03}
  er: {train.epochs: 1}
  a-gem: {train.epochs: 1}
