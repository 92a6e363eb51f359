// Prints the probability that a model answers yes to a question.
#include <iostream>
#include <vector>

#include "base/error.h"
#include "engine/engine.h"
#include "span/judge.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: ask MODEL_FOLDER QUESTION\n";
    return 2;
  }
  try {
    spanwise::Engine engine(spanwise::Settings{.model = argv[1]});
    const std::vector<spanwise::Question> questions = {{.values = {argv[2]}}};
    std::cout << std::fixed << *spanwise::Judge(engine, {}).Score({questions}).front() << '\n';
  } catch (const spanwise::Error& error) {
    std::cerr << "Error: " << error.what() << '\n';
    return 1;
  }
}
