utterances: clips/train.jsonl
features: whisper
bands: 128
sample_rate: 16_000
language: de
skip_missing: yes
tokenizer: whisper.json
prompt: whisper
normalize: [-4, 2.5]
where: duration >= 0.3
splits: {by: speaker, train: 3, val: 1}
augment:
  speeds: [0.9, 1, 1.1]
  noise: noise/
  snr: 5,15
  noise_share: 0.5
  time_masks: 2
  time_mask_share: 0.1
  band_masks: 1
  band_mask_width: 9
frame_budget: 300
fields: [speech, utterance_ids]
