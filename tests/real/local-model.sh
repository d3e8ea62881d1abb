#!/usr/bin/env bash
# A real, small, CPU-only model (SmolLM3-3B, q8_0, thinking off) behind Ollama or llama-server.
#
#   local-model.sh setup              install both servers, download and quantize the model (10 GB; 4.1 GB stays)
#   local-model.sh ollama [PORT]      serve it with Ollama, on port 18434 unless told
#   local-model.sh llama [PORT]       serve it with llama-server, on port 18435 unless told
#
# The model is "smol"; Ollama also has "smol-notools". Needs Linux, bash, curl, micromamba and uv.
# Settings: SMOL_DIR (state folder), SMOL_THREADS.
set -euo pipefail

DIR=${SMOL_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/smol3-server}
PORT=${2:-18434}
THREADS=${SMOL_THREADS:-$(nproc)}
OLLAMA=$DIR/ollama-env/bin/ollama
LLAMA=$DIR/llama-env/bin/llama-server
ollama_env=(env "HOME=$DIR/home" "OLLAMA_MODELS=$DIR/models" "OLLAMA_HOST=127.0.0.1:$PORT" OLLAMA_NO_CLOUD=1)

start_ollama() { # in the background, until this script ends
  if (: </dev/tcp/127.0.0.1/"$PORT") 2>/dev/null; then
    echo "port $PORT is taken; give another after setup" >&2
    exit 1
  fi
  mkdir -p "$DIR/home"
  "${ollama_env[@]}" "$OLLAMA" serve >"$DIR/ollama.log" 2>&1 &
  trap "kill $!" EXIT
  curl --noproxy '*' -sf -o /dev/null --retry 60 --retry-delay 1 --retry-connrefused "http://127.0.0.1:$PORT/api/version"
}

write_templates() {
  # The model's own template drops earlier tool calls, so llama-server cannot parse new ones, and it
  # holds today's date. These keep the prompt wording the model was trained on, and fix both.
  local head='<|im_start|>system
## Metadata

Knowledge Cutoff Date: June 2025
Reasoning Mode: /no_think

## Custom Instructions
'
  local intro='### Tools

You may call one or more functions to assist with the user query.
You are provided with function signatures within <tools></tools> XML tags:

<tools>'
  local format='</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>
'
  local turn='<|im_start|>assistant
<think>

</think>'
  # Ollama's default repeat_penalty (1.1) stops the model copying names and code from its prompt.
  local common="FROM $DIR/smol.gguf
PARAMETER stop <|im_end|>
PARAMETER repeat_penalty 1
PARAMETER num_thread $THREADS"

  cat >"$DIR/Modelfile.tools" <<END
$common
TEMPLATE """$head
{{ .System }}

{{ if .Tools }}$intro
{{ range .Tools }}{{ json . }}
{{ end }}$format
{{ end }}<|im_end|>
{{ range .Messages }}{{ if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>user
<tool_response>
{{ .Content }}
</tool_response><|im_end|>
{{ else if eq .Role "assistant" }}$turn
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ json .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}{{ end }}$turn
"""
END

  cat >"$DIR/Modelfile.notools" <<END
$common
TEMPLATE """$head
{{ .System }}

<|im_end|>
{{ range .Messages }}{{ if eq .Role "assistant" }}$turn
{{ .Content }}<|im_end|>
{{ else if ne .Role "system" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ end }}{{ end }}$turn
"""
END

  cat >"$DIR/smol.jinja" <<END
$head
{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{{ '\n\n' }}{% if tools %}$intro
{% for t in tools %}{{ t | tojson }}
{% endfor %}$format
{% endif %}<|im_end|>
{% for m in messages %}{% if m.role == 'user' %}<|im_start|>user
{{ m.content }}<|im_end|>
{% elif m.role == 'tool' %}<|im_start|>user
<tool_response>
{{ m.content }}
</tool_response><|im_end|>
{% elif m.role == 'assistant' %}$turn
{{ m.content or '' }}{% for c in m.tool_calls or [] %}{% if not loop.first %}{{ '\n' }}{% endif %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endif %}{% endfor %}{% if add_generation_prompt %}$turn
{% endif %}
END
}

download() {
  mkdir -p "$DIR"
  # Two environments: in a shared one Ollama loads llama.cpp's libggml-base and segfaults.
  [[ -x $OLLAMA ]] || micromamba create -q -y -p "$DIR/ollama-env" -c conda-forge 'ollama=0.24.0=cpu*'
  [[ -x $LLAMA ]] || micromamba create -q -y -p "$DIR/llama-env" -c conda-forge 'llama.cpp=9222=cpu*'
  [[ -e $DIR/smol.gguf ]] && return
  uv venv -q --allow-existing "$DIR/py"
  uv pip install -q --python "$DIR/py" huggingface_hub 'gguf==0.19.*'
  "$DIR/py/bin/python" - "$DIR/hf" <<'END'
import sys
from huggingface_hub import snapshot_download
snapshot_download("HuggingFaceTB/SmolLM3-3B", local_dir=sys.argv[1],
                  allow_patterns=["config.json", "tokenizer.json", "model-*.safetensors"])
END
}

write_gguf() { # FOLDER FILE. Ollama 0.24 runs this architecture but cannot import it.
  "$DIR/py/bin/python" - "$@" <<'END'
import json, sys
from pathlib import Path
import gguf, numpy as np

src, out = Path(sys.argv[1]), sys.argv[2]
cfg = json.loads((src / "config.json").read_bytes())
layers, heads, kv_heads = cfg["num_hidden_layers"], cfg["num_attention_heads"], cfg["num_key_value_heads"]
w = gguf.GGUFWriter(out, "smollm3")
w.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
w.add_quantization_version(gguf.GGML_QUANT_VERSION)
w.add_block_count(layers)
w.add_context_length(cfg["max_position_embeddings"])
w.add_embedding_length(cfg["hidden_size"])
w.add_feed_forward_length(cfg["intermediate_size"])
w.add_head_count(heads)
w.add_head_count_kv(kv_heads)
w.add_rope_freq_base(cfg["rope_theta"])
w.add_layer_norm_rms_eps(cfg["rms_norm_eps"])

tok = json.loads((src / "tokenizer.json").read_bytes())
vocab = {i: (t, gguf.TokenType.NORMAL) for t, i in tok["model"]["vocab"].items()}
for a in tok["added_tokens"]:
    vocab[a["id"]] = (a["content"], gguf.TokenType.CONTROL if a["special"] else gguf.TokenType.USER_DEFINED)
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("llama-bpe")
w.add_token_list([vocab[i][0] for i in range(len(vocab))])
w.add_token_types([vocab[i][1] for i in range(len(vocab))])
w.add_token_merges([" ".join(pair) for pair in tok["model"]["merges"]])
w.add_bos_token_id(cfg["bos_token_id"])
w.add_eos_token_id(cfg["eos_token_id"])
w.add_add_bos_token(False)

names, q8 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, layers), gguf.GGMLQuantizationType.Q8_0
for shard in sorted(src.glob("*.safetensors")):
    raw = np.memmap(shard, mode="r")
    start = 8 + int.from_bytes(raw[:8], "little")
    for key, t in json.loads(bytes(raw[8:start])).items():
        if key == "__metadata__":
            continue
        assert t["dtype"] == "BF16", key
        lo, hi = t["data_offsets"]
        x = np.left_shift(raw[start + lo:start + hi].view("<u2"), 16, dtype=np.uint32).view(np.float32).reshape(t["shape"])
        n = heads if ".q_proj." in key else kv_heads if ".k_proj." in key else 0
        if n:  # ggml rotates neighbouring rows; the checkpoint pairs the two halves of a head
            x = x.reshape(n, 2, -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        name = names.get_name(key, try_suffixes=[".weight"])
        if x.ndim == 2:
            w.add_tensor(name, gguf.quantize(np.asarray(x), q8), raw_dtype=q8)
        else:
            w.add_tensor(name, np.asarray(x))
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
END
}

convert() {
  if [[ ! -e $DIR/smol.gguf ]]; then
    write_gguf "$DIR/hf" "$DIR/smol.part"
    mv "$DIR/smol.part" "$DIR/smol.gguf"
    rm -r "$DIR/hf"
  fi
  write_templates
  start_ollama
  { "${ollama_env[@]}" "$OLLAMA" create smol -f "$DIR/Modelfile.tools" &&
    "${ollama_env[@]}" "$OLLAMA" create smol-notools -f "$DIR/Modelfile.notools"; } 2>"$DIR/create.log" ||
    { tail -c 600 "$DIR/create.log" >&2; exit 1; }
  local blob
  blob=$("${ollama_env[@]}" "$OLLAMA" show smol --modelfile | sed -n 's/^FROM //p')
  [[ $blob -ef $DIR/smol.gguf ]] || ln -f "$blob" "$DIR/smol.gguf" # one copy for both servers
  echo "ready in $DIR"
}

case ${1:-} in
  setup) download; convert ;;
  ollama) exec nice -n 10 "${ollama_env[@]}" "$OLLAMA" serve ;;
  llama)
    HOME=$DIR/home exec nice -n 10 "$LLAMA" --model "$DIR/smol.gguf" --alias smol --offline --no-ui \
      --host 127.0.0.1 --port "${2:-18435}" --ctx-size 4096 --parallel 1 --cache-ram 0 --temp 0 \
      --threads "$THREADS" --chat-template-file "$DIR/smol.jinja"
    ;;
  *) sed -n '2,9s/^# \?//p' "$0"; exit 2 ;;
esac
