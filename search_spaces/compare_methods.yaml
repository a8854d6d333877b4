question: Which method is best under one protocol, and at what cost?
seeds: [1993, 1996, 1997]
# The families are evaluated differently (small nets are told the task), so a preset's own is compared.
# With --trials N, each method is first searched for N trainings, and its best is then run on fresh seeds.
when:
  vit:
    space:
      method: [gr-lora, e-gr-lora, lora-drs, single-lora, inflora, slca, frozen, sequential-lora, joint]
    tuned:
      search: tpe
      seeds: [1993]
      heads_per_trial: 1 # More would be extra trials for the methods that have head settings.
      confirm: {top: 1}
      space:
        train.lr: {low: 5.0e-4, high: 1.0e-2, log: true}
        train.head_lr: {low: 2.0e-3, high: 5.0e-2, log: true}
      variants:
        gr-lora: {method: gr-lora, projector.gain: &gain {low: 0.03, high: 0.5, log: true}}
        e-gr-lora: {method: e-gr-lora, projector.gain: *gain}
        lora-drs: {method: lora-drs, projector.gain: *gain}
        single-lora: {method: single-lora}
        inflora: {method: inflora, projector.epsilon: {low: 0.8, high: 0.97}}
        slca: {method: slca, train.lr: {low: 3.0e-5, high: 1.0e-3, log: true}}
        frozen: {method: frozen} # It has nothing to tune.
        sequential-lora: {method: sequential-lora}
        joint: {method: joint}
  small-net:
    space:
      method: [gpm, irgp, irgp-exp, trgp, trgp-reg, owm, ewc, er, a-gem, single-task, joint]
    tuned:
      search: tpe
      seeds: [1993]
      confirm: {top: 1}
      space:
        train.lr: {low: 3.0e-3, high: 0.1, log: true}
      variants:
        gpm: {method: gpm, projector.epsilon: &epsilon {low: 0.9, high: 0.999}}
        irgp: {method: irgp, projector.epsilon: *epsilon, projector.beta: &beta {low: 0.1, high: 10, log: true}}
        irgp-exp: {method: irgp-exp, projector.epsilon: *epsilon}
        trgp: {method: trgp, projector.epsilon: *epsilon}
        trgp-reg: {method: trgp-reg, projector.epsilon: *epsilon, projector.beta: *beta}
        owm: {method: owm, owm.alpha: {low: 1.0e-3, high: 1, log: true}}
        ewc: {method: ewc, ewc.weight: {low: 1, high: 1000, log: true}}
        er: {method: er}
        a-gem: {method: a-gem}
        single-task: {method: single-task}
        joint: {method: joint}
  quick:
    seeds: [1993, 1996]
