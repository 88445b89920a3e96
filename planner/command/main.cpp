#include <iostream>

#include "planner/command/command.h"

int main(int count, char** arguments) {
  return ebbtide::planner::run_command({arguments + 1, arguments + count}, std::cout, std::cerr);
}
