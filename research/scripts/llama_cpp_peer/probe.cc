// Prints what llama.cpp makes of a GGUF file, as one line of JSON.
//
//   probe logits FILE TOKEN...   the logits after each token
//   probe text FILE TEXT...      each text's ids and their printed bytes, and the stop tokens

#include <llama.h>

#include <cstdio>
#include <string>
#include <vector>

namespace {

template <typename Values>
std::string json_list(const Values& values) {
  std::string list;
  for (const auto value : values) list += (list.empty() ? "" : ",") + std::to_string(value);
  return "[" + list + "]";
}

int print_logits(llama_model* model, const std::vector<std::string>& arguments) {
  llama_context_params options = llama_context_default_params();
  options.n_ctx = 256;
  options.n_threads = options.n_threads_batch = 1;
  // A 16-bit cache would add an error that is not the file's.
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, options);
  if (context == nullptr) return 1;
  const int size = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::vector<float> logits;
  for (const std::string& argument : arguments) {
    llama_token token = std::stoi(argument);
    if (llama_decode(context, llama_batch_get_one(&token, 1)) != 0) return 1;
    const float* row = llama_get_logits_ith(context, -1);
    logits.insert(logits.end(), row, row + size);
  }
  std::puts(json_list(logits).c_str());
  return 0;
}

int print_text(const llama_vocab* vocabulary, const std::vector<std::string>& texts) {
  std::printf("{\"texts\": [");
  for (const std::string& text : texts) {
    std::vector<llama_token> ids(3 * text.size() + 8);
    ids.resize(
        llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), ids.size(), true, true));
    std::vector<unsigned char> printed;
    for (const llama_token id : ids) {
      char piece[256];
      const int length = llama_token_to_piece(vocabulary, id, piece, sizeof piece, 0, true);
      printed.insert(printed.end(), piece, piece + length);
    }
    std::printf("%s[%s, %s]", &text == texts.data() ? "" : ",", json_list(ids).c_str(),
                json_list(printed).c_str());
  }
  std::vector<llama_token> stops;
  for (llama_token id = 0; id < llama_vocab_n_tokens(vocabulary); ++id) {
    if (llama_vocab_is_eog(vocabulary, id)) stops.push_back(id);
  }
  std::printf("], \"stops\": %s}\n", json_list(stops).c_str());
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  const std::vector<std::string> arguments(argv + 3, argv + argc);
  llama_backend_init();
  llama_model_params options = llama_model_default_params();
  options.n_gpu_layers = 0;
  options.vocab_only = std::string(argv[1]) == "text";
  llama_model* model = llama_model_load_from_file(argv[2], options);
  if (model == nullptr) return 1;
  return options.vocab_only ? print_text(llama_model_get_vocab(model), arguments)
                            : print_logits(model, arguments);
}
