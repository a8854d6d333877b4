question: How does accuracy depend on the LoRA rank?
space:
  lora.rank: [1, 5, 10, 20] # The paper tries 5, 10 and 20.
seeds: [1993, 1996, 1997]
when:
  quick:
    seeds: [1993, 1996]
