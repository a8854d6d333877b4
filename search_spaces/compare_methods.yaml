question: Which method is best under one protocol, and at what cost?
seeds: [1993, 1996, 1997]
# The families are evaluated differently (small nets are told the task), so a preset's own is compared.
when:
  vit:
    space:
      method: [gr-lora, e-gr-lora, lora-drs, single-lora]
  small-net:
    space:
      method: [gpm, irgp, irgp-exp, trgp, trgp-reg]
  quick:
    seeds: [1993, 1996]
