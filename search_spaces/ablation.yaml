question: What does each part of GR-LoRA add?
# The rows of the paper's Table 3. Every row has classifier alignment (CA).
variants:
  LoRA-DRS: {method: lora-drs}
  Single LoRA: {method: single-lora}
  GR-LoRA, CA only: {method: gr-lora, lms.weight: 0, gms.weight: 0}
  GR-LoRA, CA + LMS: {method: gr-lora, gms.weight: 0}
  GR-LoRA, CA + GMS: {method: gr-lora, lms.weight: 0}
  GR-LoRA: {method: gr-lora}
seeds: [1993, 1996, 1997]
when:
  quick:
    seeds: [1993, 1996]
