# scikit-learn's digits on ViT-Ti: seconds a run, and no data download.
set:
  data: {source: digits, tasks: 5}
without_path:
  data: {train_per_class: 40, test_per_class: 30}
validation:
  data.val_per_class: 40
methods:
  vit:
    model.image_size: 32
    augment.crop_scale: 0.8
    lms.trains: head
    train: {epochs: 4, batch_size: 24}
  small-net:
    model: {name: mlp, image_size: 8, channels: 1}
    train: {epochs: 5, lr: 0.05, batch_size: 10}
    projector.epsilon: 0.95
