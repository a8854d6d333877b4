# Phone photographs of 81 groceries (Klasson, Zhang and Kjellström, 2019), with their own three splits.
extends: folder
set:
  data: {source: grocery, tasks: 10}
