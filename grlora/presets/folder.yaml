# Your own images: give data.path.
set:
  data: {source: folder, tasks: 2}
methods:
  vit:
    augment: {crop_scale: 0.6, flip: true}
  small-net:
    model: {name: lenet, image_size: 32}
    train: {epochs: 20, lr: 0.01}
    projector.epsilon: 0.97
