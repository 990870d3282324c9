# The same messages as a task for lm-evaluation-harness. Run it from the repository's root.
task: support_topics
dataset_path: json
dataset_kwargs:
  data_files:
    train: examples/few-shot/shots.jsonl
    test: examples/few-shot/tickets.jsonl
test_split: test
fewshot_split: train
num_fewshot: 8
output_type: multiple_choice
doc_to_text: "Message: {{message}}\nTopic:"
doc_to_choice: [account, billing, bug, shipping]
doc_to_target: topic
metric_list:
  - metric: acc
