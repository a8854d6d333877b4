question: How does accuracy depend on the LoRA rank?
space:
  lora.rank: [1, 5, 10, 20] # The paper tries 5, 10 and 20.
# The rank moves the best learning rate, so at any one rate the sweep would mostly measure that.
retune:
  train.lr: {low: 1.0e-3, high: 1.6e-2, log: true}
seeds: [1993] # The rate is chosen on this one, and three fresh ones are reported.
when:
  quick:
    set: {data.tasks: 3} # Two digits are told apart without a LoRA, so in five tasks no rank would matter.
    retune:
      train.lr: {low: 2.0e-3, high: 1.6e-2, log: true}
    trials: 4
    confirm: {defaults: false}
  untuned: # With --set train.lr=RATE.
    seeds: [1993, 1996, 1997]
